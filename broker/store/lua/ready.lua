-- A queue's ready lists, and the ways in and out of them but for the back, which limits.lua guards.
--
-- A queue has one ready list, or once it is `ranked`, one for each priority. Position 0 of a list is
-- its front. A list's `shift` counts removals less additions at the front, so position + shift is a
-- bookmark that survives other consumers. `rewinds` rises when what lies before a bookmark may be new.

-- The ready lists in the order of delivery, each {key, rank}. They may lack this batch's arrivals.
function Queue:lists_so_far()
  if not self.known_lists then
    self.known_lists = {{key = self.ready, rank = envelope.DEFAULT_PRIORITY}}
    if self:declared().ranked then
      for rank = 9, 0, -1 do
        self.known_lists[10 - rank] = {key = KEYS[self.at + 6 + rank], rank = rank}
      end
    end
  end
  return self.known_lists
end

function Queue:lists()
  arrivals.store(self)
  return self:lists_so_far()
end

function Queue:list_of_rank(rank)
  local lists = self:lists()
  return #lists > 1 and lists[10 - rank] or lists[1]
end

-- A queue stays ranked until it is deleted, so that a change of policy strands nothing.
function Queue:rank()
  if #self:lists() == 1 then self:declare('ranked', 1) end
end

function Queue:length()
  local length = self.arriving
  for _, list in ipairs(self:lists_so_far()) do
    length = length + read('LLEN', list.key)
  end
  return length
end

-- Nothing is handed out while a pending list is half requeued, or newer messages would overtake older.
function Queue:available()
  local closing, paused = unpack(read('HMGET', self.meta, 'closing', 'paused'))
  return not paused and (closing or '0') == '0' and self:length() or 0
end

function Queue:shift(list)
  return self:get('shift:' .. list.rank) or 0
end

function Queue:note_removed(list, count)
  if count ~= 0 then self:count('shift:' .. list.rank, count) end
end

function Queue:rewind()
  if not self.rewound then self:count('rewinds', 1) end
  self.rewound = true
  self:report_filled()
end

-- For additions that the node could not foresee, so that its own consumers are served.
function Queue:report_filled()
  if not self.filled then report('filled', self.tag) end
  self.filled = true
end

-- A raw queue holds bare bodies. One that could pass for an envelope keeps its own.
function Queue:as_stored(item)
  local body = self.policy.raw and envelope.body(item)
  return body and not envelope.has_signature(body) and body or item
end

-- Puts an item at the front, as the next of its priority to be delivered.
function Queue:put_back(item)
  item = self:as_stored(item)
  self:weigh(item, 1)
  local list = self:list_of_rank(envelope.priority(item))
  write('RPUSH', list.key, item)
  self:note_removed(list, -1)
  self:note_expiry(envelope.expiry(item))
  self:rewind()
end

-- Removes the items at these positions, which are in rising order.
function Queue:remove(list, positions)
  local count = #positions
  if count == 0 then return end
  if positions[count] == count - 1 then
    write('LTRIM', list.key, 0, -1 - count)
  else
    for _, position in ipairs(positions) do
      write('LSET', list.key, -1 - position, envelope.BLANK)
    end
    local nearer_the_back = read('LLEN', list.key) - positions[1] < positions[count]
    write('LREM', list.key, nearer_the_back and count or -count, envelope.BLANK)
  end
  self:note_removed(list, count)
end

-- Up to `count` items of any list from `position` on, and no more once they pass `size` bytes.
-- Returns them and their size.
local function read_from(key, position, count, size)
  local items, bytes, chunk = {}, 0, 4
  while #items < count and bytes < size do
    local from, wanted = position + #items, math.min(chunk, count - #items)
    local found = read('LRANGE', key, -from - wanted, -from - 1)
    for i = #found, 1, -1 do
      items[#items + 1], bytes = found[i], bytes + #found[i]
    end
    if #found < wanted then break end
    chunk = next_chunk(chunk, #items, bytes)
  end
  return items, bytes
end

-- Takes chosen messages out of a ready list, in order, up to the first that has gone or for which
-- `accept(item, pick)` is false. Returns how many.
-- window: rank; shift, as it was when they were chosen; first and last, their positions then;
--         picks, each with the message's position, and what `envelope.is_picked` needs.
function Queue:extract(window, accept)
  local list, positions = self:list_of_rank(window.rank), {}
  -- Removals ahead of the picks have moved them forward, and removals behind them have not.
  local moved = self:shift(list) - window.shift
  local from = math.max(0, window.first - moved)
  local span = math.min(window.last - math.min(0, moved) - from + 1, 4 * SLICE_ITEMS)
  for i, item in ipairs((read_from(list.key, from, span, 4 * SLICE_BYTES))) do
    local pick, position = window.picks[#positions + 1], from + i - 1
    if not pick then break end
    if (moved ~= 0 or position >= pick.position) and envelope.is_picked(item, pick) then
      if not accept(item, pick) then break end
      self:weigh(item, -1)
      positions[#positions + 1] = position
    end
  end
  self:remove(list, positions)
  return #positions
end
