"""From logits to tokens: penalties, grammars, noise and drafts."""
