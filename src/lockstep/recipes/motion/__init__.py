"""Human motion from text and a scene, in two diffusion stages (Wang et al., "Move as You Say, Interact as You Can")."""
