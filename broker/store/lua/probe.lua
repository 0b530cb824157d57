#!lua flags=no-writes
-- Tries what the commit script needs of a server, and changes nothing.
-- KEYS: any one.
-- ARGV: a command that reads; its key, which need not be that one; and then any number more.

return redis.call(ARGV[1], ARGV[2])
