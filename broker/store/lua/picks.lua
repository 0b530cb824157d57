-- Takes messages that a node has chosen out of a ready list, in order, up to the first that has gone.
--
-- window: rank, the list's priority; shift, as it was when they were chosen; first and last, their positions
--         then; picks, each with the message's position and what envelope.is_picked needs.
-- `take(item, pick, bookmark)` deals with one and returns true, or returns nil to stop. Returns how many.

local batch, common, envelope, waiting = require('batch'), require('common'), require('envelope'), require('waiting')

return function(queue, window, take)
  local list, found = waiting.list_for(queue, window.rank), 0
  local shift = queue:get(list.shift) or 0
  -- Removals ahead of the picks have moved them forward, and removals behind them have not.
  local moved = shift - window.shift
  local from = math.max(0, window.first - moved)
  local span = math.min(window.last - math.min(0, moved) - from + 1, 4 * batch.SLICE_ITEMS)
  local items = common.read_list(list.key, from, span, 4 * batch.SLICE_BYTES)
  return waiting.extract(queue, list, from, items, function(item, position)
    local pick = window.picks[found + 1]
    if not pick then return nil end
    if moved == 0 and position < pick.position or not envelope.is_picked(item, pick) then return false end
    found = found + 1
    return take(item, pick, position + shift)
  end)
end
