"""Carries out an exchange's actions on its client and on several upstream connections."""
