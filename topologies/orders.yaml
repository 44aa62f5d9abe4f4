name: orders
description: Makes up ten orders a second, for the other topologies to read.

sources:
  shop:
    generate:
      every: 100ms
      partitions: 4
      key: sequence
      value:
        id: sequence
        country: "['BR', 'DE', 'FR', 'IN', 'JP'][sequence % 5]"
        total: round(random() * 200)

flows:
  placed: {from: shop, to: {topic: orders, retention: 1d}}
