name: duo
