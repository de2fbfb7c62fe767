"""The pages of a long list of samples that the dashboard has read. A place is a row's index in the whole list."""

from collections.abc import Callable, Iterable

from wlab.client.results import Page, SampleRecord

PAGE = 200
_KEPT_PAGES = 8

Found = tuple[Page[SampleRecord], int | None]  # a page, and the place of the sample that the query was to find


class SamplePages:
    """Rows keep their places while their values refresh."""

    def __init__(self) -> None:
        self._pages: dict[int, list[SampleRecord]] = {}

    def __len__(self) -> int:
        return len(self._pages)

    def at(self, place: int) -> SampleRecord | None:
        page = self._pages.get(place // PAGE, ())
        return page[place % PAGE] if place % PAGE < len(page) else None

    def first_missing(self, places: Iterable[int]) -> int | None:
        """The number of the first page that these places need, and that has not been read."""
        return next((place // PAGE for place in places if place // PAGE not in self._pages), None)

    def whole_list(self, length: int) -> list[SampleRecord] | None:
        """None unless every page of a list of this length is here."""
        if self.first_missing(range(0, length, PAGE)) is not None:
            return None
        return [record for page in self._pages.values() for record in page]

    def add(self, number: int, records: Iterable[SampleRecord], cursor: int) -> None:
        """Beyond a few pages, those furthest from the cursor are dropped."""
        self._pages[number] = list(records)
        for far in sorted(self._pages, key=lambda n: abs(n - cursor // PAGE))[_KEPT_PAGES:]:
            del self._pages[far]

    def refresh(self, records: Iterable[SampleRecord]) -> None:
        fresh = {record.id: record for record in records}
        for page in self._pages.values():
            page[:] = [fresh.get(record.id, record) for record in page]

    def clear(self) -> None:
        self._pages = {}


def read_cursor_page(query: Callable[..., Found], line: int) -> tuple[int, Page[SampleRecord]]:
    """The cursor's new place and its page. That is where the query finds its sample, or else `line`."""
    place = line
    page, found = query(offset=line // PAGE * PAGE)
    for _ in range(3):  # while the run trains, the sample may move on between two requests
        wanted = max(0, min(line, page.matched - 1)) if found is None else found
        if wanted // PAGE == place // PAGE:
            return wanted, page
        place = wanted
        page, found = query(offset=wanted // PAGE * PAGE)
    return place, page
