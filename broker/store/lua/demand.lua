-- How nodes share a queue.
--
-- A node's claim travels with its sends, so left alone it would always get there first. Each node
-- with consumers therefore keeps an entry in the queue's demand hash, under its lease:
--   holders  its pending lists on the queue; the entry goes with the last
--   weight   its consumers that have credit
--   served   messages taken per such consumer; the node that is behind goes next

local demand = {}
do
  -- A node that was busy for a while does not get to make up for more than this.
  local GREATEST_LEAD = 64

  local function save(queue, lease, entry)
    write('HSET', queue.demand, lease, cjson.encode(entry))
  end

  -- Other nodes learn of pushes by key tracking. This is for changes that touch no ready list.
  function demand.wake_rivals(queue)
    if read('EXISTS', queue.demand) == 1 and queue:length() > 0 then
      redis.call('PUBLISH', batch.wake_channel, queue.tag)
    end
  end

  function demand.count_holders(queue, lease, change)
    local entry = cjson.decode(read('HGET', queue.demand, lease) or '{"holders":0,"weight":0,"served":0}')
    entry.holders = entry.holders + change
    if entry.holders > 0 then
      save(queue, lease, entry)
    else
      write('HDEL', queue.demand, lease)
    end
    return entry.holders
  end

  local function fair_share(mine, peers, available)
    local weight, lead, is_next = mine.weight, 0, true
    for _, peer in ipairs(peers) do
      local ahead = math.max(-GREATEST_LEAD, math.min(GREATEST_LEAD, mine.served - peer.served))
      weight, lead = weight + peer.weight, lead + ahead * peer.weight
      is_next = is_next and ahead <= 0
    end
    local share = mine.weight * (available - lead) / weight
    -- Rounding up for the node that is next means that somebody always takes something.
    return math.max(0, math.min(available, is_next and math.ceil(share) or math.floor(share)))
  end

  -- Posts this node's `want` and returns its turn: {share = how many of the `available` messages it
  -- may take, contested = whether other nodes consume too}. Pass the turn to `demand.finish`.
  function demand.begin(queue, want, available)
    local mine, rivals = nil, {}
    for lease, json in pairs(as_table(read('HGETALL', queue.demand))) do
      if lease == batch.lease then mine = cjson.decode(json) else rivals[lease] = cjson.decode(json) end
    end
    if not mine then return {share = 0} end
    local turn = {mine = mine, share = available, contested = next(rivals) ~= nil}

    local was_hungry, is_hungry = mine.weight > 0, want.weight > 0
    -- A node that is alone spares the writes; its entry is corrected at its first contested claim.
    turn.stale = was_hungry ~= is_hungry or (turn.contested and mine.weight ~= want.weight)
    mine.weight = want.weight
    if not turn.contested then return turn end
    if was_hungry and not is_hungry then demand.wake_rivals(queue) end

    -- Rivals that have left their share untouched since the node last looked are dead or stuck.
    local insist = want.insist_at and want.insist_at == (queue:get('dispatched') or 0)
    local peers, least, most = {}, math.huge, -math.huge
    for lease, rival in pairs(rivals) do
      if rival.weight > 0 and insist then
        rival.weight = 0
        save(queue, lease, rival)
      elseif rival.weight > 0 then
        peers[#peers + 1] = rival
        least, most = math.min(least, rival.served), math.max(most, rival.served)
      end
    end
    if #peers > 0 and is_hungry then
      mine.served = was_hungry and math.max(mine.served, most - GREATEST_LEAD) or least
      turn.share = fair_share(mine, peers, available)
    end
    return turn
  end

  function demand.finish(queue, turn, taken)
    if turn.contested and taken > 0 then
      turn.mine.served = turn.mine.served + taken / math.max(1, turn.mine.weight)
      turn.stale = true
    end
    if turn.stale then save(queue, batch.lease, turn.mine) end
  end
end
