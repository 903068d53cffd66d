"""Code that only the notebooks use. cpcore never imports it."""
