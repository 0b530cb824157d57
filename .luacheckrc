-- The scripts run in Redis, and broker/store/script.py fills in the names in capitals that follow ARGV.
std = 'lua51'
read_globals = {
  'redis', 'cjson', 'cmsgpack', 'struct', 'bit', 'KEYS', 'ARGV',
  'CODE', 'WHAT', 'KEY', 'QUEUE_KEY', 'ENVELOPE', 'EVENT', 'MEMORY', 'META', 'OPS', 'RECORD', 'TEXT',
}
max_line_length = 125
