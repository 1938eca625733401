# Two hosts, each with a 24 GB card such as an RTX 4090, on 10 Gbit/s Ethernet.
# Estimates from data sheets, less what real kernels lose; nothing here was measured.
device: cuda
hosts: 2
ranks-per-host: 1
memory: 23.5G
read-rate: 900 GB/s
product-rate: 140 TFLOP/s
latency-between-hosts: 100 us
rate-between-hosts: 9 Gbit/s
