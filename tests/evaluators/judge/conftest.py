from tests.support.judge_fixtures import list_cache_files, make_judge, short_backoff, start_server

__all__ = ["list_cache_files", "make_judge", "short_backoff", "start_server"]
