def keeps_writing(completion_ids, tokens):
    """A reward on each of the first `tokens` tokens, 1 in all. The token that ends the response earns nothing."""
    return [[(place < min(tokens, len(ids) - 1)) / tokens for place in range(len(ids))] for ids in completion_ids]
