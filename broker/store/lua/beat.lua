#!lua flags=allow-oom
-- Renews a lease outside a batch, unless it has lapsed. See ops/leases.lua.
-- KEYS: the nodes' beats. ARGV: the lease.
-- Returns its new beat, or 0 if it has lapsed.

if redis.call('HEXISTS', KEYS[1], ARGV[1]) == 0 then return 0 end
return redis.call('HINCRBY', KEYS[1], ARGV[1], 1)
