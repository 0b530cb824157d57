-- A section's claim, which moves ready messages to pending lists and returns a ClaimAnswer (see records.py).
--
-- claim: want, a Want, and post, whether to note it even if this node is alone (see fair_share.lua);
--        takers, the ClaimTakers end to end, and holders, the names of their pending lists;
--        count and size, the most to move in all, though a size may be passed by one message;
--        direct, whether this batch's arrivals may bypass the ready list;
--        take and look, if the node chooses the messages itself (see matching.lua).
-- The takers share what there is in the order given. They may be only a few of the consumers that the want counts.

local batch, waiting = require('batch'), require('waiting')

local call, min, ceil = redis.call, math.min, math.ceil
local bytes_left = 2 * batch.SLICE_BYTES -- This is for all the claims of the batch together.
local NOTHING = {}
local ROOM_WAIT_MS = 20 -- A stream's group that has had no room for more entries asks again after this long.

-- Fills a stream group's queue with as many ready messages as the claim could use.
local function top_up(queue, claim)
  local wanted, passed = 0, 0
  for at = 0, #claim.takers - 1, #RECORD.ClaimTaker do
    wanted = wanted + claim.takers[at + RECORD.ClaimTaker.most]
  end
  if claim.look then
    wanted = wanted + 2 * batch.SLICE_ITEMS
    -- What a look has passed over stays in the queue, and must not keep later entries out.
    local bookmark = claim.look.bookmarks[ENVELOPE.DEFAULT_PRIORITY + 1]
    if bookmark then passed = math.max(0, bookmark - (queue:get('shift:4') or 0)) end
  end
  local lacking = min(wanted, claim.count) - math.max(0, waiting.length(queue) - passed)
  require('streams').pull(queue, lacking, min(claim.size, bytes_left))
end

-- Returns an empty portion for each taker, or 0 for one whose pending list is closing or unknown.
local function empty_portions(queue, claim)
  if not claim.holders[1] then return {} end
  local portions = call('HMGET', queue.holders, unpack(claim.holders))
  for i = 1, #portions do
    portions[i] = tonumber(portions[i]) and NOTHING or 0 -- An open list has its number of consumers there.
  end
  return portions
end

-- Fills the portions with up to `share` messages from the front of the queue. Returns how many it took.
local function share_out(queue, claim, portions, share)
  local count, size, taken, takers = min(share, claim.count), min(claim.size, bytes_left), 0, claim.takers
  for i = 1, #portions do
    if taken >= count or size <= 0 or queue.met_group or queue.awaits_page then break end
    if portions[i] ~= 0 then
      local at, rivals = (i - 1) * #RECORD.ClaimTaker, claim.want[RECORD.Want.weight] - i + 1
      local most = min(takers[at + RECORD.ClaimTaker.most], rivals > 1 and ceil((count - taken) / rivals) or count - taken)
      local pending, room = KEYS[takers[at + RECORD.ClaimTaker.key]], takers[at + RECORD.ClaimTaker.size]
      local portion, moved, bytes = waiting.claim(queue, pending, most, min(size, room))
      portions[i], taken, size, bytes_left = portion, taken + moved, size - bytes, bytes_left - bytes
    end
  end
  return taken
end

local function bears_on_each_message(policy)
  return policy.max_rate or policy.max_pending or policy.ttl_ms or policy.max_length or policy.counts_bytes
    or policy.max_message_size or policy.raw
end

return function(queue, claim)
  local numbers, nodes = queue.numbers, redis.pcall('HLEN', queue.demand)
  if queue.is_damaged or type(nodes) ~= 'number' or not waiting.length(queue) then
    return require('lifecycle').check(queue)
  end
  if numbers.blanks then waiting.compact(queue, true) end
  if queue.policy.group then top_up(queue, claim) end
  if not claim.direct then waiting.lists(queue) end
  local portions = empty_portions(queue, claim)

  -- Nothing is handed out while a pending list is half requeued, or newer messages would overtake older.
  local is_open = not numbers.paused and (tonumber(numbers.closing) or 0) == 0
  local ready = is_open and waiting.length(queue) or 0
  local available = ready
  if queue.policy.max_rate then available = min(ready, require('pace').turns_available(queue)) end
  local vacancies = queue.policy.max_pending and require('vacancies').count(queue)
  if vacancies then available = min(available, vacancies) end
  local share, turn = available, nil
  if nodes ~= 1 or claim.post then
    turn = require('fair_share').begin(queue, claim.want, available)
    share, available = turn.share, turn.available
  end

  local taken, order, seen
  if claim.take or claim.look then
    order, seen = require('matching')(queue, claim, portions, available)
    taken = #order
  else
    taken = share_out(queue, claim, portions, share)
  end

  if queue.traced then require('trace').note_claimed(queue, claim.holders, portions) end
  if queue.awaits_page then available, share = taken, taken end -- The node is woken when the page is in.
  if turn then require('fair_share').finish(queue, turn, taken) end
  if taken > 0 then queue:count('dispatched', taken) end
  -- A stream keeps its entries, and a paged queue brings in another page for each that is drained.
  local is_refilled = queue.policy.group or numbers.sealed and queue:get('paged')
  local wait_ms = queue.policy.max_rate and require('pace').spend(queue, taken, ready - taken) or -1
  if queue.is_held_back and ready == taken then wait_ms = math.max(wait_ms, ROOM_WAIT_MS) end
  if vacancies then wait_ms = math.max(wait_ms, 0) end
  return RECORD.ClaimAnswer{
    depth = available - taken,
    share = math.max(0, share - taken),
    is_contested = turn and turn.contested,
    dispatched = tonumber(numbers.dispatched) or 0,
    met_group = queue.met_group,
    is_clear = is_open and ready == taken and not (queue.has_policy and bears_on_each_message(queue.policy)),
    wait_ms = wait_ms,
    is_full = vacancies == taken and ready > taken,
    frees_memory = not is_refilled,
    has_stubs = queue.has_handed_out_stubs,
    portions = portions,
    order = order,
    seen = seen,
  }
end
