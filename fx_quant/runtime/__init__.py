"""The backend: it rewrites each graph, caches its weights and hands the rest to Inductor."""
