from bd3lm.cli import main

main()
