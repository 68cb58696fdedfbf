def rarely(tokens):
    return tokens[0] % 4 == 0
