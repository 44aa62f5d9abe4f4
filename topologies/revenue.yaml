name: revenue
description: Running totals by country, and a summary of every five seconds.

# Change a field, `by` or the window, and save: the results are computed again from all the orders so far.
# Once you have changed `minimum`, such an edit needs `on_edit: rebuild`, since past orders get the new minimum too.

vars:
  minimum: 20 # Change it and save: it applies at once, and the totals carry on.

sources:
  orders: {topic: orders}

flows:
  counted:
    from: orders
    steps:
      - filter: value.total >= vars.minimum

  totals:
    from: counted
    steps:
      - aggregate:
          id: by_country
          by: {country: value.country}
          fields: {orders: count(), revenue: sum(value.total)}
    to: revenue

  summary:
    from: counted
    steps:
      - aggregate:
          id: recent
          by: {}
          window: {tumbling: 5s, grace: 0s}
          emit: final
          fields: {orders: count(), revenue: sum(value.total), smallest: min(value.total)}
      - log: value
    to: revenue-recent

tests:
  - name: leaves small orders out
    vars: {minimum: 20}
    input:
      - value: {country: FR, total: 30}
      - value: {country: FR, total: 5}
      - value: {country: FR, total: 70}
    latest_only: true
    expect:
      revenue:
        - {key: FR, value: {country: FR, orders: 2, revenue: 100}}
