# What docker-compose.yml includes while WARDFED_KITS is not set.
services: {}
