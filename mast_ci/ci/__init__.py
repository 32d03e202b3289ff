"""Integration with CI platforms: GitHub and GitLab."""
