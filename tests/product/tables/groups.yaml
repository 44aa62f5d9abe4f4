name: groups
sources:
  picks: {topic: picks}
  packs: {topic: packs, key: value.place}
  orders: {topic: orders}
  logins: {topic: logins}
tables:
  shelves: {topic: shelves, key: value.place}
flows:
  by_object: {from: picks, steps: [aggregate: {id: a, by: value.place, fields: {n: count()}}, map: value.n], to: by-object}
  by_map:
    from: picks
    steps:
      - aggregate: {id: b, by: {shelf: value.place.shelf, all: "[value.place]"}, fields: {n: count()}}
      - map: value.n
    to: by-map
  by_literal: {from: picks, steps: [key_by: "{'z': 1, 'a': value.place}", aggregate: {id: h, fields: {n: count()}}], to: by-literal}
  only_written: {from: picks, steps: [key_by: value.place, map: 0], to: only-written}
  firsts: {from: picks, steps: [key_by: value.place, dedupe: {id: c, within: 1h}, map: 0], to: firsts}
  folded: {from: picks, steps: [fold: {id: d, by: value.place, start: 0, update: state + 1, as: n}, map: value.n], to: folded}
  named: {from: picks, steps: [lookup: {table: shelves, key: value.place, as: shelf}, map: value.shelf.name], to: named}
  joined:
    from: picks
    steps:
      - join: {id: e, with: packs, key: value.place, within: 1h, as: pack}
      - map: 0
    to: joined
  coupons:
    from: orders
    steps:
      - aggregate: {id: f, by: value.shop, fields: {orders: count(), coupons: count(value.coupon.code)}}
    to: coupons
  last: {from: logins, steps: [fold: {id: g, by: value.user, update: value, as: last}], to: last}
tests:
  - name: the order of an object's fields makes no other key
    input:
      - {source: shelves, value: {place: {shelf: 2, aisle: 1}, name: tea}}
      - {source: packs, value: {place: {shelf: 2, aisle: 1}}}
      - {source: picks, value: {place: {aisle: 1, shelf: 2}}}
      - {source: picks, value: {place: {shelf: 2, aisle: 1}}}
    expect:
      by-object: [{key: &key '{"aisle":1,"shelf":2}', value: 1}, {key: *key, value: 2}]
      by-map: [{key: &map '{"shelf":2,"all":[{"aisle":1,"shelf":2}]}', value: 1}, {key: *map, value: 2}]
      by-literal: [key: &literal '{"z":1,"a":{"aisle":1,"shelf":2}}', key: *literal]
      only-written: [key: *key, key: '{"shelf":2,"aisle":1}']
      firsts: [key: *key]
      folded: [value: 1, value: 2]
      named: [value: tea, value: tea]
      joined: [key: *key, key: *key]
  - name: an absent field is not counted
    latest_only: true
    input:
      - {source: orders, value: {shop: north, coupon: {code: SPRING}}}
      - {source: orders, value: {shop: north, coupon: {}}}
      - {source: orders, value: {shop: north, coupon: null}}
      - {source: orders, value: {shop: north}}
    expect:
      coupons: [{key: north, value: {orders: 4, coupons: 1}}]
  - name: a null group names the ways out
    input: [{source: orders, value: {shop: null}}]
    expect_error: &ways "give a default with `coalesce`, or drop such records with a `filter`"
  - name: so does an absent one
    input: [{source: orders, value: {}}]
    expect_error: *ways
  - name: so does that of a fold
    input: [{source: logins, value: {user: null}}]
    expect_error: *ways
