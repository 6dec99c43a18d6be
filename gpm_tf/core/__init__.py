"""The library, whose public names `gpm_tf` exports. The other parts there are the launcher's."""
