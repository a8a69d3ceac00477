"""`h3gen profile`: several configurations of one request, timed in turns and compared with the first."""
