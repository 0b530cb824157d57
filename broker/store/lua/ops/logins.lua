-- The console's logins. They are kept by ops, which a full Redis still runs, so that an operator can get in to mend it.

local batch = require('batch')

local ops = {}

-- keep_login: store one, or with no `record` forget it.
-- op: key; record; lifetime (ms).
ops.keep_login = {}

function ops.keep_login.run(op, scope)
  local key = scope.keys[op.key]
  if op.record then batch.write('SET', key, op.record, 'PX', op.lifetime) else batch.write('UNLINK', key) end
end

-- find_login: read one.
-- op: key.
-- Returns its record, or "".
ops.find_login = {}

function ops.find_login.run(op, scope)
  return redis.call('GET', scope.keys[op.key]) or ''
end

return ops
