"""Reads from a scheduler's steps which adapters each one has."""


def adapters_by_step(steps):
    by_slot = {}
    found = []
    for step in steps:
        by_slot |= {admission.slot: admission.adapter for admission in step.admissions}
        slots = [*step.slots, *(admission.slot for admission in step.admissions)]
        found.append({by_slot[slot] for slot in slots} - {0})
    return found
