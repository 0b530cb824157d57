-- The archive's feed: a copy of each message whose op has `archive`, made in the same unit.
--
-- op.archive: queue, the feed; destination, as an escaped header value; most, the feed's cap;
--             drops, whether a full feed misses the copy instead of refusing the message.
-- A copy's body is the whole original envelope, and its header `archived` names the destination.

local archive = {}

function archive.check(op, plan)
  if not op.archive then return end
  local feed = Queue.open(op.archive.queue)
  plan.archived = (plan.archived or 0) + op.last - op.first + 1
  return batch.full and FULL or feed:check()
    or not op.archive.drops and feed:length() + plan.archived > op.archive.most
    and 'the archive is ' .. integer(op.archive.most) .. ' messages behind (max_backlog)'
end

function archive.copy(op)
  if not op.archive then return end
  local feed, copies = Queue.open(op.archive.queue), {}
  local count, header = op.last - op.first + 1, 'archived:' .. op.archive.destination .. '\n'
  for i = 1, op.archive.drops and math.min(count, op.archive.most - feed:length()) or count do
    local item = ARGV[op.first + i - 1]
    copies[i] = envelope.new(envelope.identity(item), now, header, item)
  end
  if #copies > 0 then
    feed:append(copies, 1, #copies, 0)
    feed:report_filled()
  end
  if #copies < count then redis.pcall('HINCRBY', keys.totals, 'unarchived', count - #copies) end
end
