# Two hosts, each with two L40S cards on PCIe 4.0, on 10 Gbit/s Ethernet.
# Estimates from data sheets, less what real kernels lose; nothing here was measured.
device: cuda
hosts: 2
ranks-per-host: 2
memory: 44.5G
read-rate: 720 GB/s
product-rate: 220 TFLOP/s
latency-within-host: 9 us
rate-within-host: 18 GB/s
latency-between-hosts: 100 us
rate-between-hosts: 9 Gbit/s
