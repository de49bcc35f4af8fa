"""`make bench`: how soon a model reaches its first step, with cachekit and without."""
