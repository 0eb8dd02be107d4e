# Two small databases, and two tables that are declared by hand. docs/configuration.md lists every setting.
warehouse: warehouse

databases:
  shop:
    path: landing/shop
    schema: shop.sql
    tables:
      public.customers:
        exclude_columns: [phone]
  bank:
    path: landing/bank
    consistent: true
    defaults:
      key: [id]
      columns: {id: int, balance: int}

tables:
  products:
    source:
      path: landing/products
    key: [product_id]
    sequence_by: last_update_time
    columns:
      product_id: bigint
      category: string
      product_name: string
      quantity_available: bigint
      last_update_time: timestamp
    partition_by: [category]

  reviews:
    source:
      path: landing/reviews
      timestamp_column: committed
    key: [review_id]
    sequence_by: committed
    columns:
      marketplace: string
      customer_id: bigint
      review_id: string
      product_id: string
      product_parent: bigint
      product_title: string
      star_rating: int
      helpful_votes: int
      total_votes: int
      vine: boolean
      verified_purchase: boolean
      review_headline: string
      review_body: string
      review_date: date
      year: int
      product_category: string
    partition_by: [product_category]
    history: true
    audit:
      rules:
        one_to_five_stars: star_rating BETWEEN 1 AND 5
      max_delete_share: 0.5

reports:
  customer_spending:
    sql: >
      SELECT c.id, c.name, sum(o.total) AS spent
      FROM shop_public.customers c JOIN shop_public.orders o ON o.customer_id = c.id
      GROUP BY c.id, c.name

  balances:
    sql: >
      SELECT id, c.balance AS checking, s.balance AS savings, c.balance + s.balance AS total
      FROM bank_public.checking c JOIN bank_public.savings s USING (id)

  inventory_report:
    table: products
    group_by: [category]
    measures:
      product_count: count(*)
      units_available: sum(quantity_available)

  review_report:
    table: reviews
    group_by: [product_category]
    measures:
      comment_count: count(*)
      avg_star: avg(star_rating)
    opening_balances:
      - {product_category: Camera, comment_count: 1240, avg_star: 4.20729367860598}
      - {product_category: Industrial_Supplies, comment_count: 95, avg_star: 4.80167540490342}
      - {product_category: PC, comment_count: 663, avg_star: 3.80123467540571}
