"""HTML for a notebook's output cell."""


def as_typed(markup: str) -> str:
    """Jupyter would otherwise typeset whatever lies between two dollar signs."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'
