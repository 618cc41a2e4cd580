"""Measurements that have a target, by subject."""
