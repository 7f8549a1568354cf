-- Fails unless the user may run the commands that only some requests need.
--
-- KEYS[1] is a shard's hash. Returns 1.
--
-- Invariant: the hash is left as it was. A batch that lacked one of these rights could be stopped
-- between its writes.

redis.call('HGET', KEYS[1], 'marker')
redis.call('HLEN', KEYS[1])
redis.call('HSCAN', KEYS[1], 0, 'COUNT', 1)
redis.call('HDEL', KEYS[1], 'probe')
redis.call('HSET', KEYS[1], 'probe', '')
redis.call('HDEL', KEYS[1], 'probe')
return 1
