"""A small database as DMS replicates it: a schema dump, a full load of two tables, then changes and a new table."""

SCHEMA_FILE = "shop.sql"
SCHEMA = """\
CREATE TABLE public.customers (
    id bigint NOT NULL,
    name text NOT NULL,
    phone text
);

CREATE TABLE public.orders (
    id bigint NOT NULL,
    customer_id bigint NOT NULL,
    total numeric(10,2) NOT NULL
);

CREATE TABLE public.refunds (
    order_id bigint NOT NULL,
    line integer NOT NULL,
    amount numeric(10,2) NOT NULL
);

ALTER TABLE ONLY public.customers ADD CONSTRAINT customers_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.orders ADD CONSTRAINT orders_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.refunds ADD CONSTRAINT refunds_pkey PRIMARY KEY (order_id, line);
"""
FULL_LOAD = {
    "public/customers/LOAD00000001.csv": "1,Ada,555-0101\n2,Grace,555-0102\n",
    "public/orders/LOAD00000001.csv": "10,1,19.90\n11,2,120.00\n",
}
CHANGES = {
    "public/orders/20240612-100100000.csv": "U,10,1,24.90\nI,12,1,5.10\n",
    "public/refunds/20240612-100100000.csv": "I,11,1,20.00\n",
}
