"""`python -m anfold`."""

from anfold.cli import main

if __name__ == "__main__":
    main()
