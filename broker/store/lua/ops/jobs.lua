-- The op that looks for a scheduled message by its job's id.

local batch, common, delayed = require('batch'), require('common'), require('delayed')
local lifecycle, Queue = require('lifecycle'), require('queue')

local ops = {}

-- seek_delayed: search a slice of the delayed set, in the order in which it is due.
-- op: queue; due and sequence, of the last one searched, or 0; text, which a wanted item has somewhere in it.
-- Returns Sought.
ops.seek_delayed = {check = lifecycle.check_op}

function ops.seek_delayed.run(op, scope)
  local queue, found = Queue.open(scope, op.queue), {}
  local from, count, bytes, chunk = delayed.index_of(queue, op.due, op.sequence + 1), 0, 0, 1
  while count < 4 * batch.SLICE_ITEMS and bytes < batch.SLICE_BYTES do
    local members = redis.call('ZRANGE', queue.delayed, from + count, from + count + chunk - 1)
    for i, member in ipairs(members) do
      if string.find(member, op.text, 1, true) then
        local sequence, item = delayed.split(member)
        local _, due = delayed.at(queue, from + count + i - 1)
        found[#found + 1] = RECORD.DelayedItem{due = due, sequence = sequence, item = item}
      end
      bytes = bytes + #member
    end
    if #members < chunk then return RECORD.Sought{found = found, due = nil, sequence = nil} end
    count = count + chunk
    chunk = common.next_chunk(chunk, count, bytes)
  end
  local last, due = delayed.at(queue, from + count - 1)
  return RECORD.Sought{found = found, due = due, sequence = delayed.split(last)}
end

return ops
