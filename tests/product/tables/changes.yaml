name: changes
sources:
  visits: {topic: visits}
tables:
  by_id: {topic: by-id, envelope: debezium}
  by_column: {topic: by-column, envelope: debezium, key: value.id}
  by_handle: {topic: by-handle, envelope: debezium, key: value.handle}
  everywhere: {topic: everywhere, envelope: debezium, key: value.handle, global: true}
flows:
  ids: {from: by_id, to: ids}
  columns: {from: by_column, to: columns}
  handles: {from: by_handle, to: handles}
  found:
    from: visits
    steps:
      - lookup: {table: everywhere, key: value.handle, as: user, kind: left}
      - map: "coalesce(value.user.bio, 'nobody')"
    to: found
tests:
  - name: a tombstone alone deletes its row, and only once
    input:
      - {source: by_id, key: '{"id":7}', value: &wren {op: c, after: {id: 7, handle: wren, bio: long}}}
      - {source: by_column, key: '{"id":7}', value: *wren}
      - {source: by_handle, key: '{"id":7}', value: *wren}
      - {source: by_id, key: '{"id":7}', value: null}
      - {source: by_id, key: '{"id":7}', value: null}
      - {source: by_column, key: '{"id":7}', value: null}
      - {source: by_handle, key: '{"schema":{},"payload":{"id":7}}', value: {schema: null, payload: null}}
    expect:
      ids: &deleted [key: "7", {key: "7", value: null}]
      columns: *deleted
      handles: [key: wren, {key: wren, value: null}]
  - name: an update of the key's column deletes the old row, with or without `before`
    input:
      - {source: by_handle, key: '{"id":7}', value: *wren}
      - {source: by_handle, key: '{"id":7}', value: {op: u, before: {id: 7, handle: wren}, after: {id: 7, handle: finch}}}
      - {source: by_handle, key: '{"id":7}', value: {op: u, before: null, after: {id: 7, handle: lark}}}
      - {source: by_handle, value: {op: c, after: {handle: owl}}}
      - {source: by_handle, value: {op: u, before: {handle: owl}, after: {handle: tit}}}
    expect:
      handles:
        - key: wren
        - {key: wren, value: null}
        - key: finch
        - {key: finch, value: null}
        - key: lark
        - key: owl
        - {key: owl, value: null}
        - key: tit
  - name: a delete whose `before` has only the primary key finds its row
    latest_only: true
    input:
      - {source: by_handle, key: '{"id":7}', value: *wren}
      - {source: by_handle, key: '{"id":8}', value: {op: c, after: {id: 8, handle: lark}}}
      - {source: by_handle, key: '{"id":7}', value: {op: d, before: {id: 7, handle: ""}}}
      - {source: by_handle, key: '{"id":8}', value: {op: d, before: {id: 8, handle: null}}}
    expect: {handles: []}
  - name: records that are keyed by a column that repeats delete only the row that they name
    latest_only: true
    input:
      - {source: by_handle, key: '{"team":1}', value: {op: r, after: {team: 1, handle: wren}}}
      - {source: by_handle, key: '{"team":1}', value: {op: r, after: {team: 1, handle: lark}}}
      - {source: by_handle, key: '{"team":1}', value: {op: d, before: {team: 1, handle: wren}}}
      - {source: by_handle, key: '{"team":1}', value: null}
    expect: {handles: [key: lark]}
  - name: a placeholder of any type keeps its column's value
    latest_only: true
    input:
      - source: by_id
        key: '{"id":3}'
        value: {op: c, after: {n: 1, text: a, blob: AQ==, tags: [b], ids: [c], numbers: [4], pairs: {d: e}}}
      - source: by_id
        key: '{"id":3}'
        value:
          op: u
          after:
            n: 2
            text: &unchanged __debezium_unavailable_value
            blob: X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==
            tags: [*unchanged]
            ids: [b68a35a7-17ad-35b3-af2a-ae46edb4545a]
            numbers: [95, 95, 100, 101, 98, 101, 122, 105, 117, 109, 95, 117, 110, 97, 118, 97, 105, 108, 97, 98, 108, 101, 95, 118, 97, 108, 117, 101]
            pairs: {__debezium_unavailable_value: *unchanged}
      - {source: by_id, key: '{"id":4}', value: {op: u, before: {text: f}, after: {text: *unchanged}}}
    expect:
      ids:
        - {key: "3", value: {n: 2, text: a, blob: AQ==, tags: [b], ids: [c], numbers: [4], pairs: {d: e}}}
        - {key: "4", value: {text: f}}
  - name: a global table follows the same changes
    input:
      - {source: everywhere, key: '{"id":7}', value: *wren}
      - {source: everywhere, key: '{"id":7}', value: {op: u, after: {id: 7, handle: finch, bio: *unchanged}}}
      - {source: visits, value: {handle: wren}}
      - {source: visits, value: {handle: finch}}
      - {source: everywhere, key: '{"id":7}', value: null}
      - {source: visits, value: {handle: finch}}
    expect:
      found: [value: nobody, value: long, value: nobody]
  - name: logical types are read as the schema says, in the key too
    input:
      - source: by_id
        key: '{"schema":{"fields":[{"field":"id","name":"org.apache.kafka.connect.data.Decimal","parameters":{"scale":"0"}}]},"payload":{"id":"Bw=="}}'
        value:
          schema:
            fields:
              - field: after
                fields:
                  - {field: total, name: org.apache.kafka.connect.data.Decimal, parameters: {scale: "2"}}
                  - {field: round, name: org.apache.kafka.connect.data.Decimal, parameters: {scale: "-2"}}
                  - {field: debt, name: io.debezium.data.VariableScaleDecimal}
                  - {field: days, items: {name: io.debezium.time.Date}}
                  - {field: sent, name: io.debezium.time.MicroTimestamp}
                  - {field: zoned, name: io.debezium.time.ZonedTimestamp}
                  - {field: opens, name: org.apache.kafka.connect.data.Time}
                  - {field: never, name: io.debezium.time.MicroTimestamp}
          payload:
            op: c
            after:
              total: B88=
              round: Bw==
              debt: {scale: 1, value: /w==}
              days: [20148, null]
              sent: 1740824100250000
              zoned: "2025-03-01T11:15:00+01:00"
              opens: 3600000
              never: 9223372036825200000
    expect:
      ids:
        - key: "7"
          value:
            total: 19.99
            round: 700
            debt: -0.1
            days: ["2025-03-01T00:00:00Z", null]
            sent: "2025-03-01T10:15:00.250Z"
            zoned: "2025-03-01T10:15:00Z"
            opens: 3600s
            never: 9223372036825200000
  - name: a decimal that is no base64 names its column
    input:
      - source: by_id
        key: "1"
        value:
          schema: {fields: [{field: after, fields: [{field: total, name: org.apache.kafka.connect.data.Decimal}]}]}
          payload: {op: c, after: {total: "19.99"}}
    expect_error: "in `after`: in `total`: a decimal must be"
  - name: Kafka Connect's keys are unwrapped
    input:
      - {source: by_id, key: "Struct{id=7}", value: *wren}
      - {source: by_id, key: '"c2"', value: *wren}
      - {source: by_column, key: "Struct{id=7}", value: *wren}
      - {source: by_column, key: "Struct{id=7}", value: null}
    expect:
      ids: [key: "7", key: c2]
      columns: *deleted
  - name: an update that sets the key's column to null deletes the row, with or without `before`
    input:
      - {source: by_handle, key: '{"id":7}', value: *wren}
      - {source: by_handle, key: '{"id":7}', value: {op: u, after: {id: 7, handle: null}}}
      - {source: by_handle, value: {op: c, after: {handle: owl}}}
      - {source: by_handle, value: {op: u, before: {handle: owl}, after: {handle: null}}}
    expect:
      handles: [key: wren, {key: wren, value: null}, key: owl, {key: owl, value: null}]
  - name: a new row whose key is null says so
    input: [{source: by_handle, key: '{"id":7}', value: {op: c, after: {id: 7, handle: null}}}]
    expect_error: "`key` gives null"
  - name: a placeholder is no key
    input:
      - {source: by_handle, key: '{"id":7}', value: *wren}
      - {source: by_handle, key: '{"id":7}', value: {op: u, after: {id: 7, handle: *unchanged}}}
    expect_error: "placeholder for the unchanged column `handle`"
  - name: a change removes the row that was stored under its key without the logical type
    latest_only: true
    input:
      - {source: by_id, key: '{"id":20148}', value: {op: c, after: {id: 20148}}}
      - {source: by_column, key: '{"id":20148}', value: {op: c, after: {id: 20148}}}
      - {source: by_id, key: '{"id":20149}', value: {op: c, after: {bio: long}}}
      - source: by_id
        key: &day '{"schema":{"fields":[{"field":"id","name":"io.debezium.time.Date"}]},"payload":{"id":20148}}'
        value: {op: d}
      - {source: by_column, key: *day, value: null}
      - source: by_id
        key: '{"schema":{"fields":[{"field":"id","name":"io.debezium.time.Date"}]},"payload":{"id":20149}}'
        value: {op: u, after: {bio: *unchanged}}
    expect:
      ids: [{key: "2025-03-02T00:00:00Z", value: {bio: long}}]
      columns: []
