-- The archive's feed: a copy of each message whose op has `archive`, made in the same unit.
--
-- op.archive: queue, the feed; destination, as an escaped header value; most, the feed's cap;
--             drops, whether a full feed misses the copy instead of refusing the message.
-- A copy's body is the whole original envelope. Its header `archived` names the destination, and
-- `archived-at` is the time in µs.

local archive = {made = 0}

-- The archive's key is (id, time), and a message for several destinations has one id, so each copy gets
-- a microsecond of its own. Making one takes longer than that, so the next batch begins later still.
function archive.next_time()
  archive.made = archive.made + 1
  return integer(microseconds + archive.made - 1)
end

function archive.check(op, plan)
  if not op.archive then return end
  local feed = Queue.open(op.archive.queue)
  plan.archived = (plan.archived or 0) + op.last - op.first + 1
  if op.archive.drops then return feed:check() end
  return batch.full and FULL or feed:check()
    or feed:length() + plan.archived > op.archive.most
    and 'the archive is ' .. integer(op.archive.most) .. ' messages behind (max_backlog)'
end

function archive.copy(op)
  if not op.archive then return end
  local feed, copies = Queue.open(op.archive.queue), {}
  local count, label = op.last - op.first + 1, 'archived:' .. op.archive.destination .. '\narchived-at:'
  local room = not op.archive.drops and count or batch.full and 0 or op.archive.most - feed:length()
  for i = 1, math.min(count, room) do
    local item = ARGV[op.first + i - 1]
    copies[i] = envelope.new(envelope.identity(item), now, label .. archive.next_time() .. '\n', item)
  end
  if #copies > 0 then
    feed:append(copies, 1, #copies, 0)
    feed:report_filled()
  end
  if #copies < count then redis.pcall('HINCRBY', keys.totals, 'unarchived', count - #copies) end
end
