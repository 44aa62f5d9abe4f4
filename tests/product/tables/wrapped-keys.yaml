name: wrapped-keys
errors: skip
sources:
  orders: {topic: orders}
  keyed: {topic: keyed}
  raw: {topic: raw, key_format: bytes}
  visits: {topic: visits}
  calls: {topic: calls}
  payments: {topic: payments}
tables:
  customers: {topic: customers}
  accounts: {topic: accounts}
  decoded: {topic: decoded, key_format: json}
  users: {topic: users, envelope: debezium}
  everywhere: {topic: everywhere, global: true}
  members: {topic: members}
  teams: {topic: teams}
  rates: {topic: rates}
flows:
  towns:
    from: orders
    steps:
      - lookup: {table: customers, key: value.id, as: plain, kind: left}
      - lookup: {table: decoded, key: value.id, as: town}
      - map: value.town
    to: towns
  owners: {from: keyed, steps: [lookup: {table: accounts, as: owner}, map: value.owner], to: owners}
  raw_owners: {from: raw, steps: [lookup: {id: raw_accounts, table: accounts, as: owner}], to: raw-owners}
  visitors: {from: visits, steps: [lookup: {table: users, as: user}], to: visitors}
  callers: {from: calls, steps: [lookup: {table: everywhere, key: value.id, as: caller}], to: callers}
  staff: {from: members, steps: [lookup: {table: teams, key: value.team, as: team}], to: staff}
  paid: {from: payments, steps: [lookup: {table: rates, key: value.id, as: rate, at: {event_time: 1h}}], to: paid}
tests:
  - name: a JSON string names its format
    input:
      - {source: customers, key: '"c2"', value: Aldby}
      - {source: orders, value: {id: c2}}
    expect_error: "on the table, set `key_format: json`"
  - name: that format matches
    input: [{source: decoded, key: c2, value: Aldby}, {source: orders, value: {id: c2}}]
    expect: {towns: [value: Aldby]}
  - name: a struct names `key`
    input:
      - {source: customers, key: "Struct{id=1}", value: Aldby}
      - {source: orders, value: {id: 1}}
    expect_error: "on the table, set `key`"
  - name: a row that may be a change event also names `envelope`
    input:
      - {source: customers, key: "Struct{id=1}", value: {id: 1}}
      - {source: orders, value: {id: 1}}
    expect_error: "`key: value.id`, or `envelope: debezium` if"
  - name: a change event names `envelope` first
    input:
      - {source: customers, key: "Struct{id=1}", value: {op: c, after: {id: 1}}}
      - {source: orders, value: {id: 1}}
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
  - name: a key in quotes among the table's others is ordinary text
    input:
      - {source: customers, key: '"red shoes"', value: 1}
      - {source: customers, key: shoes, value: 2}
      - {source: decoded, key: red shoes, value: Aldby}
      - {source: orders, value: {id: red shoes}}
    expect: {towns: [value: Aldby]}
  - name: so is one among the events' keys, even as the first
    input:
      - {source: accounts, key: shoes, value: Ada}
      - {source: keyed, key: '"red shoes"', value: {}}
      - {source: keyed, key: shoes, value: {}}
      - {source: keyed, key: '"shoes"', value: {}}
    expect: {owners: [value: Ada]}
  - name: a source's keys are taken as they are with `bytes`
    input: [{source: accounts, key: c2, value: Ada}, {source: raw, key: '"c2"', value: {}}]
    expect: {raw-owners: []}
  - name: an object as the events' key, where the envelope has unwrapped the table's
    input:
      - {source: users, key: '{"id":1}', value: {op: c, after: {id: 1}}}
      - {source: visits, key: '{"id":1}', value: {}}
    expect_error: "on the source, set `key`"
  - name: an object as the table's key
    input: [{source: customers, key: '{"id":1}', value: Aldby}, {source: orders, value: {id: 1}}]
    expect_error: "on the table, set `key`"
  - name: the same in a global table
    input: [{source: everywhere, key: '{"id":1}', value: Ada}, {source: calls, value: {id: 1}}]
    expect_error: "on the table, set `key`"
  - name: the same in a lookup on rows, whose table comes last
    input: [{source: members, key: ada, value: {team: 1}}, {source: teams, key: '{"id":1}', value: Sales}]
    expect_error: "on the table, set `key`"
  - name: the same at event time
    input: [{source: rates, key: '{"id":1}', value: 2}, {source: payments, value: {id: 1}}]
    expect_error: "on the table, set `key`"
  - name: an object matches an object
    input: [{source: everywhere, key: '{"id":1}', value: Ada}, {source: calls, value: {id: {id: 1}}}]
    expect: {callers: [value: {id: {id: 1}, caller: Ada}]}
