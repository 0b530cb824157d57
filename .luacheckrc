-- The scripts run in Redis, and broker/store/script.py fills in the last four names.
std = 'lua51'
read_globals = {'redis', 'cjson', 'struct', 'bit', 'KEYS', 'ARGV', 'KEY', 'QUEUE_KEY', 'ENVELOPE', 'OPS'}
max_line_length = 125
