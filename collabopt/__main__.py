"""`python -m collabopt` is the `collabopt` command."""

from collabopt.cli import main

if __name__ == "__main__":
    main()
