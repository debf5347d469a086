"""Holds the operations through which all model code computes, each in an eager form and a fused one."""
