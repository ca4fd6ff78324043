def kept_apart(problem, groups, by_size, state):
    return groups
