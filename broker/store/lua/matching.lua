-- A claim for selectors and groups. The node looks at a window of the queue in one batch, chooses, and takes
-- what it chose in the next. See waiting.lua for bookmarks.
--
-- claim.take: windows (see picks.lua), each pick with the number of its taker; owners, each taker's name as
--             the owner of a group; put_back, `rewinds` less `freed` at the look.
-- claim.look: bookmarks, one for each priority from 0, or false for the front; count; freed, the number of
--             the last event that the node has heard of (see groups.lua), if it wants the rest.
-- Returns how many it took, and {each taken message's taker, what it saw}. That is {the `rewinds` counter,
-- the `freed` counter, the events or 0 if they are lost, windows}, and a window is
-- {priority, shift, put_back, its first position, 1 if it reaches the end, heads, owners}. A head is an
-- envelope without its body. `owners` has an index into the heads and a name for each that has an owner.

local batch, common, envelope = require('batch'), require('common'), require('envelope')
local groups, waiting = require('groups'), require('waiting')

local function put_back(queue, list)
  return queue:get('put_back:' .. list.priority) or 0
end

local function take(queue, claim, portions, order)
  local put_back_now = (queue:get('rewinds') or 0) - (queue:get('freed') or 0)
  for i, portion in ipairs(portions) do
    if portion == 0 then return end
    portions[i] = {}
  end

  local function hand_out(item, pick, bookmark)
    local group, closes = envelope.group(item)
    local owner = group and groups.owner(queue, group)
    -- An earlier message of the group may have come back. Among its own consumers, the node decides.
    if group and put_back_now ~= claim.take.put_back or owner and common.lease_of(owner) ~= batch.request.lease then
      return nil
    end
    item = envelope.inspect(item) and item or envelope.wrap(item)
    batch.write('LPUSH', KEYS[claim.takers[pick.taker][1]], item)
    table.insert(portions[pick.taker], item)
    table.insert(order, pick.taker)
    if closes then
      groups.close(queue, group, not queue.numbers.ranked and bookmark)
    elseif group and owner ~= claim.take.owners[pick.taker] then
      groups.assign(queue, group, claim.take.owners[pick.taker])
    end
    return true
  end

  for _, window in ipairs(claim.take.windows) do
    if require('picks')(queue, window, hand_out) < #window.picks then break end
  end
end

-- Replaces the items with their heads, and returns their owners.
local function outline(queue, items)
  local owners, known, inspect, sub = {}, {}, envelope.inspect, string.sub
  for i = 1, #items do
    local item = items[i]
    local whole, grouped, head_size = inspect(item)
    local group = grouped and envelope.group(item)
    if not whole then
      item = envelope.view(item)
      head_size = select(3, inspect(item))
    elseif group then
      if known[group] == nil then known[group] = groups.owner(queue, group) end
      if known[group] then owners[#owners + 1], owners[#owners + 2] = i - 1, known[group] end
    end
    items[i] = sub(item, 1, head_size)
  end
  return owners
end

local function look(queue, request)
  local windows, count, size = {}, request.count, batch.SLICE_BYTES
  for _, list in ipairs(waiting.lists(queue)) do
    local shift, bookmark = queue:get(list.shift) or 0, request.bookmarks[list.priority + 1]
    local position = bookmark and math.max(0, bookmark - shift) or 0
    if position > list.length then position = 0 end -- Another program has been popping.
    local heads, bytes = common.read_list(list.key, position, math.min(count, list.length - position), size)
    local at_end = position + #heads >= list.length and 1 or 0
    windows[#windows + 1] = {list.priority, shift, put_back(queue, list), position, at_end, heads, outline(queue, heads)}
    count, size = count - #heads, size - bytes
  end
  local events = not request.freed and {} or groups.freed_since(queue, request.freed)
  return {queue:get('rewinds') or 0, queue:get('freed') or 0, events or 0, windows}
end

return function(queue, claim, portions, available)
  local order = {}
  if available > 0 and claim.take then take(queue, claim, portions, order) end
  return #order, {order, available > 0 and claim.look and look(queue, claim.look) or nil}
end
