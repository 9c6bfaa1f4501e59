"""Network definitions, without kernels: layout, activation, loss, weight decay and symmetries."""
