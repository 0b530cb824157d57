-- The op that keeps the trend. A full Redis still runs it, since that is when an operator most wants to see what has
-- happened, and the sampler keeps the trend within a small share of the memory.

local batch = require('batch')

local call = redis.call
local ops = {}

-- keep_trend: become the sampler and write fields of the trend's hash, unless another live node is the sampler or the hash
-- has been written since this node read it. Safe to run twice.
-- op: key; version, as it was read; fields; first, the place in ARGV of the first field's value.
-- Returns 1 if it has done so. The version has then risen by one.
--
-- It does not use `batch.write`. Nobody was promised a sample, so the node should neither wait for replicas to have one,
-- nor conclude from the loss of one that Redis has lost messages.
ops.keep_trend = {}

function ops.keep_trend.run(op, scope)
  local key, lease = scope.keys[op.key], batch.request.lease
  local sampler, version = unpack(call('HMGET', key, 'sampler', 'version'))
  if sampler and sampler ~= lease and call('HEXISTS', KEYS[KEY.NODES], sampler) == 1 then return 0 end
  if (tonumber(version) or 0) ~= op.version then return 0 end
  local written = {'sampler', lease, 'version', op.version + 1}
  for i, field in ipairs(op.fields) do
    table.insert(written, field)
    table.insert(written, scope.args[op.first + i - 1])
  end
  call('HSET', key, unpack(written))
  return 1
end

return ops
