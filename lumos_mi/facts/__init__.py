"""Facts, their readers, exposure strata and the options they are tested with."""
