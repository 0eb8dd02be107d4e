# The project that compose.yaml runs. The table `public.orders` becomes `source_public.orders`.
databases:
  source:
    url: ${env:SOURCE_URL}
