"""Objectives that span both kinds: the paper's six variants, mixtures and schedules."""
