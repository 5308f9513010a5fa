"""The ops that gradient rules and expansions are written in, by family."""
