"""What rewritten methods call. Each step gives the stock result: by one of our ops, or else by the stock code.

None writes to a tensor that it is given, since a hook or a cache may hold that. Eager decode is bound by the host, so
the usual path of each step makes as few Python calls as it can.
"""
