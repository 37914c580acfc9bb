"""Collects from games of several agents, who need not act at the same times.

Each agent of each environment is a slot. A slot's transition is open from its action until it next
acts or its episode ends. Closed transitions, called moves, come out in flat arrays by group.
"""
