name: wrapped-keys
errors: skip
sources:
  orders: {topic: orders}
  keyed: {topic: keyed}
tables:
  customers: {topic: customers}
  accounts: {topic: accounts}
  decoded: {topic: decoded, key_format: json}
flows:
  towns:
    from: orders
    steps:
      - lookup: {table: customers, key: value.id, as: plain, kind: left}
      - lookup: {table: decoded, key: value.id, as: town}
      - map: value.town
    to: towns
  owners: {from: keyed, steps: [lookup: {table: accounts, as: owner}, map: value.owner], to: owners}
tests:
  - name: a JSON string names its format
    input: [{source: customers, key: '"c2"', value: Aldby}]
    expect_error: "on the table, set `key_format: json`"
  - name: that format matches
    input: [{source: decoded, key: c2, value: Aldby}, {source: orders, value: {id: c2}}]
    expect: {towns: [value: Aldby]}
  - name: a struct names `key`
    input: [{source: customers, key: "Struct{id=1}", value: Aldby}]
    expect_error: "on the table, set `key`"
  - name: a row that may be a change event also names `envelope`
    input: [{source: customers, key: "Struct{id=1}", value: {id: 1}}]
    expect_error: "`key: value.id`, or `envelope: debezium` if"
  - name: a change event names `envelope` first
    input: [{source: customers, key: "Struct{id=1}", value: {op: c, after: {id: 1}}}]
    expect_error: "on the table, set `envelope: debezium`"
  - name: so does one with a schema, in a lookup by own keys
    input:
      - {source: accounts, key: '"c2"', value: {schema: {}, payload: {op: r, after: {id: c2}}}}
      - {source: keyed, key: c2, value: {}}
    expect_error: "on the table, set `envelope: debezium`"
  - name: own keys that are wrapped alike match, and may miss
    input:
      - {source: accounts, key: "Struct{id=1}", value: Ada}
      - {source: keyed, key: "Struct{id=2}", value: {}}
      - {source: keyed, key: "Struct{id=1}", value: {}}
    expect: {owners: [value: Ada]}
  - name: only the table's own keys are wrapped
    input: [{source: accounts, key: '"c2"', value: Ada}, {source: keyed, key: c2, value: {}}]
    expect_error: "on the table, set `key_format: json`"
  - name: only the events' own keys are wrapped
    input: [{source: accounts, key: "1", value: Ada}, {source: keyed, key: "Struct{id=1}", value: {}}]
    expect_error: "on the source, set `key`"
