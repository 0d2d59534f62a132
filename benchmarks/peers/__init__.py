"""What survives a kill, in Onward and its peers: `table` asks, `runs` starts and kills, and each
`with_` script trains `job` in one library."""
