# Kept as YAML for its anchors. `.ci/check-web` checks it against every topology file in the repository.
$schema: http://json-schema.org/draft-07/schema#
title: anabranch topology
definitions:
  variable: &variable {type: string, pattern: '\$\{'}
  scalar: &scalar {type: [string, number, boolean]}
  name: &name {type: [string, number, boolean], pattern: '^[A-Za-z0-9_-]{1,64}$|\$\{'}
  topic: &topic {type: [string, number, boolean], pattern: '^[A-Za-z0-9._-]{1,249}$|\$\{'}
  expression: &expression {type: [string, number, boolean, "null"]}
  duration: &duration
    type: [string, integer]
    maximum: 0
    pattern: '^\s*(0|(\d+\s*(ms|s|m|h|d)\s*)+)$|\$\{'
    examples: [250ms, 10s, 5m, 1h30m, 7d]
  flag: &flag {anyOf: [{type: boolean}, *variable, {enum: ["true", "false"]}]}
  count: &count {type: [integer, string], minimum: 0, pattern: '^[\d_]+$|\$\{'}
  options: &options {type: object, additionalProperties: false}
  by: &by
    description: The key, as an expression or a map of named ones. The default is the record's key.
    type: [string, number, boolean, object, "null"]
    additionalProperties: *expression
  id: &id {<<: *name, description: Unique in the topology. State and internal topics are named after it.}
  as: &as {<<: *scalar, description: The field that the result is added as.}
  format:
    anyOf:
      - enum: [json, text, bytes, avro, protobuf]
      - *variable
      - <<: *options
        minProperties: 1
        maxProperties: 1
        properties:
          csv:
            <<: *options
            required: [columns]
            properties:
              columns: {anyOf: [*scalar, {type: array, items: *scalar}]}
              delimiter: {type: string, default: ","}
          avro: {<<: *options, properties: {schema: {type: string}}}
          protobuf: {<<: *options, properties: {schema: {type: string}, message: {type: string}}}
  formats:
    properties: &formats
      format: {description: How values are written., default: json, allOf: [$ref: "#/definitions/format"]}
      key_format: {description: How keys are written., default: text, anyOf: [enum: [long, int], $ref: "#/definitions/format"]}
  input:
    properties: &input
      <<: *formats
      topic: {description: "The topic to read, or several.", anyOf: [*topic, {type: array, items: *topic}]}
      generate:
        <<: *options
        description: Makes records up. Expressions see `sequence` and `random()`.
        required: [value]
        properties: {every: *duration, partitions: *count, count: *count, key: *expression, value: {}}
      key: {<<: *expression, description: An expression that replaces the record's key.}
      time: {<<: *expression, description: An expression for event time. The default is the record's timestamp.}
      time_unit: {description: The unit of a `time` that is a number., anyOf: [enum: [s, ms, us, ns], *variable]}
      start:
        description: Where a topology with no progress begins.
        anyOf: [enum: [earliest, latest], {type: [integer, string], pattern: '^[\d-]|\$\{'}]
      repartition: {<<: *flag, description: Set it if the topic is not placed by murmur2 of its key.}
      idle_after: {<<: *duration, description: A partition that is silent for so long holds no clock back., default: 30s}
      advance_when_idle: {<<: *flag, description: "With all partitions idle, the clock goes on at wall-clock pace."}
      max_ahead: {<<: *duration, description: A record further past the wall clock does not move the clock., default: 1m}
  sink:
    anyOf:
      - *topic
      - <<: *options
        properties:
          <<: *formats
          topic: *topic
          partitions: {<<: *count, description: "How many partitions it is created with, if it is missing."}
          retention:
            description: How long the topic keeps a record. One that exists is only ever made to keep them longer.
            anyOf: [*duration, {const: forever}]
          topic_from: {<<: *expression, description: Picks an existing topic for each record.}
          allow: {type: string, description: The regular expression that a picked topic must match.}
  step:
    anyOf:
      - const: changes
      - <<: *options
        minProperties: 1
        maxProperties: 1
        properties:
          filter: {<<: *expression, description: Keeps the records for which this is true.}
          map: {description: "Replaces the value with an expression, or a map or list of them."}
          set: {type: object, description: Adds or replaces fields.}
          drop: {description: Removes fields., anyOf: [*scalar, {type: array, items: *scalar}]}
          flat_map: {<<: *expression, description: Gives one event for each item of a list.}
          key_by: {<<: *expression, description: Replaces the key.}
          set_headers: {type: object, additionalProperties: *expression, description: Sets headers. Null removes one.}
          log: {description: "Prints this, and passes the record on."}
          changes: {type: ["null", object], maxProperties: 0, description: Turns rows into events.}
          call:
            <<: *options
            description: Runs a processor that the embedding program registered.
            required: [processor]
            properties: {processor: *name, id: *id, with: {}}
          aggregate:
            <<: *options
            description: Groups records, with or without a window.
            required: [id]
            properties:
              id: *id
              by: *by
              window:
                <<: *options
                properties:
                  tumbling: *duration
                  hopping: *duration
                  every: *duration
                  session: *duration
                  sliding: *duration
                  zone: {type: string, examples: [Europe/Paris]}
                  grace: {<<: *duration, description: How long a window stays open after its end.}
              emit: {default: updates, anyOf: [enum: [updates, final], *variable]}
              fields:
                type: object
                description: Expressions over calls such as count(), sum(x) and top(x, order, n).
                additionalProperties: *expression
              ttl: {<<: *duration, description: Deletes a group so long after its newest input.}
          lookup:
            <<: *options
            description: Adds the row of a table.
            required: [table, as]
            properties:
              table: *name
              key: *expression
              as: *as
              id: *id
              kind: {default: inner, anyOf: [enum: [inner, left], *variable]}
              at:
                anyOf: [const: latest, *variable, {<<: *options, required: [event_time], properties: {event_time: *duration}}]
          join:
            <<: *options
            description: Pairs the events of two flows that have the same key and are close in time.
            required: [id, with, within, as]
            properties:
              id: *id
              with: *name
              key: *expression
              with_key: *expression
              within: {anyOf: [*duration, {<<: *options, properties: {before: *duration, after: *duration}}]}
              grace: *duration
              kind: {default: inner, anyOf: [enum: [inner, left, outer], *variable]}
              as: *as
          dedupe:
            <<: *options
            description: Drops an event that is close in time to one that passed with the same key.
            required: [id, within]
            properties: {id: *id, by: *by, within: *duration}
          fold:
            <<: *options
            description: Keeps a state for each key, which each event replaces.
            required: [id, update, as]
            properties: {id: *id, by: *by, start: {}, update: {}, as: *as, timeout: *duration, on_timeout: {}}
  record:
    properties: &record
      key: {}
      value: {}
      raw: {<<: *scalar, description: "The value's bytes, instead of `value`."}
      time: {type: [integer, string], description: Milliseconds or RFC 3339.}
      headers: {type: object}
<<: *options
required: [name]
properties:
  name: {<<: *name, description: The topology's identity.}
  description: *scalar
  vars: {type: object, description: "Defaults that `--var` overrides. Expressions read `vars.name`, and other text `${name}`."}
  sources:
    type: object
    description: Streams of events, by name.
    additionalProperties:
      <<: *options
      properties:
        <<: *input
        tombstones: {default: skip, anyOf: [enum: [skip, keep], *variable]}
  tables:
    type: object
    description: Rows by key, by name.
    additionalProperties:
      <<: *options
      properties:
        <<: *input
        file: {type: string, description: "A CSV, JSON Lines or JSON file, instead of a topic."}
        encoding: {type: string, description: "Of a file with no byte-order mark, such as windows-1252.", default: utf-8}
        skip_lines: {<<: *count, description: Lines to pass over at the top of the file.}
        delimiter: {type: string, description: "Between the file's cells. By default it is detected."}
        columns: {description: The names for a file with no header., anyOf: [*scalar, {type: array, items: *scalar}]}
        decimal_comma: {<<: *flag, description: "The file writes numbers like 1.250,5."}
        decimal_point: {<<: *flag, description: "The file writes numbers like 1,250.5."}
        empty: {description: What an empty cell is., default: text, anyOf: [enum: [null, "null", text], *variable]}
        envelope: {anyOf: [const: debezium, *variable]}
        global: {<<: *flag, description: Every instance holds all of it.}
        ttl: {<<: *duration, description: Deletes a row once the clock is so far past its time.}
  flows:
    type: object
    description: What is done with records, by name.
    additionalProperties:
      <<: *options
      required: [from]
      properties:
        from: {description: "A source, table or flow. A list merges them.", anyOf: [*name, {type: array, items: *name}]}
        steps: {type: [array, "null"], items: {$ref: "#/definitions/step"}}
        to:
          description: Where its records are written.
          anyOf: [$ref: "#/definitions/sink", {type: array, items: {$ref: "#/definitions/sink"}}]
  errors:
    description: What becomes of a record that fails.
    default: fail
    anyOf:
      - enum: [fail, skip]
      - *variable
      - {<<: *options, required: [dead_letter], properties: {dead_letter: *topic, payload: *flag}}
  on_edit: {description: Whether an edit reads the input again., default: auto, anyOf: [enum: [auto, rebuild, forward], *variable]}
  renamed_from: {<<: *name, description: The topology whose state and progress this one takes over.}
  on_state_loss: {description: Whether a step may start empty where an edit would otherwise be refused., default: refuse, anyOf: [enum: [refuse, allow], *variable]}
  settings:
    <<: *options
    properties:
      compression: {default: none, anyOf: [enum: [none, lz4, zstd, snappy, gzip], *variable]}
      standbys: *count
      max_records_per_second: *count
  tests:
    type: array
    description: Run by `anabranch test`.
    items:
      <<: *options
      required: [name]
      properties:
        name: *scalar
        vars: {type: object}
        input: {type: array, items: {<<: *options, properties: {<<: *record, source: *name}}}
        expect:
          type: object
          description: The complete output of each topic that is named.
          additionalProperties: {type: [array, "null"], items: {<<: *options, properties: *record}}
        expect_error: *scalar
        close_windows: *flag
        any_order: *flag
        latest_only: *flag
