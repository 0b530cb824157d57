"""A config file's users. "guest" is the one that test clients log in as."""

import json

from argon2 import PasswordHasher


def _user(name, password, grants):
    cheap_hash = json.dumps(PasswordHasher(1, 8, 1).hash(password))
    return f'[[users]]\nname = "{name}"\npassword_hash = {cheap_hash}\n{grants}\n'


USERS = (
    _user("guest", "guest", "admin = true")
    + _user("root", "secret", "admin = true")
    + _user("clerk", "secret", 'read = ["/queue/clerk.>"]')
    + _user("watcher", "secret", "monitor = true")
)
